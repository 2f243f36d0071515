# The hard check of 4.4.2 looks for system files that are newer than this one.
mkdir -p /var/tmp
touch /var/tmp/provisioned
