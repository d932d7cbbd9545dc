# Installs the Debian package $1, and leaves none of the servers that come with it running or enabled.
# Units that were enabled before are not touched.

enabled_units() {
    command -v systemctl >/dev/null || return 0
    systemctl list-unit-files --state=enabled --type=service,socket --no-legend | cut -d ' ' -f 1
}

apt-get update -qq || exit
enabled_before=$(enabled_units)

# The first two variables ask SysV init and systemd to start nothing. The package still enables its units.
RUNLEVEL=1 SYSTEMD_OFFLINE=1 DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "$1"
status=$?

# An installation that failed half way may have enabled some, too.
for unit in $(enabled_units); do
    if ! printf '%s\n' "$enabled_before" | grep -qxF "$unit"; then
        systemctl disable --now "$unit" || status=1
    fi
done
exit "$status"
