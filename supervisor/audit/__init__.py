"""What agents and their code say, held against the record: transcripts, lanes and call sites."""
