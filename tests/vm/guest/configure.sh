# Make the unpacked packages in the current folder a system that boots. This runs on the host, in place of their scripts.
mkdir -p opt proc sys dev run home srv etc/systemd/system/multi-user.target.wants var/lib/systemd/linger
cp usr/share/libc-bin/nsswitch.conf usr/share/base-files/profile etc/
ln -sfn mawk usr/bin/awk
ln -sfn gcc usr/bin/cc
ln -sfn which.debianutils usr/bin/which
ln -sfn ../proc/self/mounts etc/mtab
ln -sfn ../run var/run
echo guest > etc/hostname
echo '127.0.0.1 localhost guest' > etc/hosts
: > etc/resolv.conf
od -An -N16 -tx1 /dev/urandom | tr -d ' ' > etc/machine-id

cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
: > etc/subuid
id=1000
for user in ana ben; do
    echo "$user:*:$id:$id::/home/$user:/bin/bash" >> etc/passwd
    echo "$user:*:$id:" >> etc/group
    echo "$user:$((id * 100000)):65536" >> etc/subuid
    install -d -o $id -g $id -m 750 "home/$user"
    id=$((id + 1))
done
cp etc/subuid etc/subgid
rm -f etc/shadow etc/gshadow
systemd-sysusers --root="$PWD" 2> /dev/null
for kind in auth account password session; do echo "$kind required pam_permit.so" > "etc/pam.d/common-$kind"; done
cp etc/pam.d/common-session etc/pam.d/common-session-noninteractive
echo 'session optional pam_systemd.so' >> etc/pam.d/common-session

# As on Ubuntu.
cat > etc/sysctl.d/ubuntu.conf <<END
kernel.yama.ptrace_scope = 1
fs.protected_regular = 2
fs.protected_fifos = 1
fs.protected_hardlinks = 1
fs.protected_symlinks = 1
END

# The tests' way in. Without udev, which is slow to emulate, the port has only the kernel's name.
cat > etc/systemd/system/qemu-guest-agent.service <<END
[Unit]
After=systemd-user-sessions.service systemd-logind.service
[Service]
ExecStart=/bin/sh -c 'exec qemu-ga --path /dev/vport*p1'
END
ln -sf ../qemu-guest-agent.service etc/systemd/system/multi-user.target.wants/
for unit in systemd-udevd.service systemd-udevd-control.socket systemd-udevd-kernel.socket systemd-udev-trigger.service \
    systemd-hwdb-update.service systemd-binfmt.service \
    systemd-journal-catalog-update.service systemd-firstboot.service systemd-sysusers.service getty.target; do
    ln -sf /dev/null "etc/systemd/system/$unit"
done
