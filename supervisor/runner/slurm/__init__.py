"""The same run as a Slurm job. Slurm does all the scheduling; the hosts share only plain files in the state folder."""
