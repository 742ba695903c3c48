"""Power cuts and reboots. A cut loses all that the guest's kernel has not written to its disks."""

# The workspace is on another disk than the state folder, so that syncing one does not save the other by chance.
WORKSPACE = """
mkdir /srv/ana/work; cd /srv/ana/work
for n in $(seq 100 139); do echo old > $n; done
git init -q; git config user.name ana; git config user.email ana@guest; git add .; git commit -qm start; sync
"""
AGENT = "sed -i s/old/new/ 1*; git commit -qam work; seq 9000000 > model.pt"  # 68 MiB, which is not stored.
DESCRIBE = "cd /srv/ana/work; git fsck --no-dangling; git log --format=%s; git status --short; cat 1* | uniq -c | xargs"
WAIT_FOR_DAEMON = "until [ -S ~/.local/state/supervisor/queue/guest/daemon.sock ]; do sleep 0.5; done; sleep 1"
BEFORE, APPLIED = "start\n40 old\n", "work\nstart\n?? model.pt\n40 new\n"


def cut_and_boot(guest):
    guest.cut_power()
    guest.boot()


def test_power_cut_during_a_run(guest):
    guest.sh(WORKSPACE)
    agent = "rm 100; for n in $(seq 9999); do echo $n > count; echo line $n; sleep 0.05; done"
    guest.sh(f"""
        cd /srv/ana/work; supervisor run --contract true -- sh -c '{agent}' > ~/out 2> ~/err &
        until grep -qsx 'line 40' ~/out; do kill -0 $!; sleep 0.2; done
    """)
    cut_and_boot(guest)

    shown = guest.execute("supervisor show last")
    assert "INTERRUPTED" in shown.out and "the machine went down" in shown.out, shown
    assert "AUTHENTIC" in guest.sh("supervisor verify last --deep").out
    assert "line 20\n" in guest.sh("supervisor logs last").out
    assert guest.sh(f"supervisor restore last --force >&2; {DESCRIBE}").out == BEFORE


def test_power_cuts_before_during_and_after_apply(guest):
    guest.sh(f"{WORKSPACE} supervisor run --copy --contract 'grep -q new 100' -- sh -c '{AGENT}'")
    cut_and_boot(guest)

    guest.sh("""
        cd /srv/ana/work; supervisor apply last > ~/out 2>&1 &
        until read -r word < 110 && [ $word = new ]; do kill -0 $! || { cat ~/out; exit 1; }; sleep 0.001; done
        kill -STOP $!; grep -x old 139
    """)
    cut_and_boot(guest)
    assert "so its changes were undone" in guest.sh("supervisor ps").err
    assert guest.sh(DESCRIBE).out == BEFORE

    guest.sh("cd /srv/ana/work; supervisor apply last")
    cut_and_boot(guest)
    assert guest.sh(f"{DESCRIBE}; seq 9000000 | cmp - model.pt").out == APPLIED


def test_queued_jobs_survive_a_reboot_and_a_power_cut_under_the_unit(guest):
    guest.sh("loginctl enable-linger ana", user="root")
    guest.sh(f"""
        supervisor daemon --install; systemctl --user daemon-reload; systemctl --user enable --now supervisor
        {WAIT_FOR_DAEMON}
        mkdir work; cd work
        for job in a b c; do
            script="trap 'echo $job > saved; exit' TERM; echo $job >> started; sync"
            test $job = c || script="$script; sleep 9999 & wait"
            supervisor run --detach --live --hold card --name $job -- sh -c "$script"
        done
        until grep -qs a started; do sleep 0.5; done
    """)
    guest.sh(f"systemctl --user restart supervisor; {WAIT_FOR_DAEMON}; test ! -e work/saved")
    guest.reboot()
    # Root waits, since a login of ana's would start the unit too.
    guest.sh("timeout 300 sh -c 'until grep -q b /home/ana/work/started; do sleep 0.5; done'", user="root")
    cut_and_boot(guest)
    guest.sh("timeout 300 sh -c 'until grep -q c /home/ana/work/started; do sleep 0.5; done'", user="root")

    listed = guest.sh("supervisor wait c >&2; supervisor ps; systemctl --user disable --now supervisor").out
    assert [line.split()[1] for line in listed.splitlines()[1:]] == ["interrupted", "interrupted", "unchecked"]
    assert guest.sh("cat work/started work/saved").out == "a\nb\nc\na\n"
    assert guest.sh("supervisor verify a --deep; supervisor verify b --deep").out.count("AUTHENTIC") == 2
