mkdir -p /app/offsite/api
for ((minute = 0; minute < 1440; minute++)); do
    level=ok
    ((minute < 877 || minute % 97 != 4)) || level=ALERT
    printf '2025-03-30T%02d:%02d %s used=%d%%\n' $((minute / 60)) $((minute % 60)) "$level" $((84 + minute / 120))
done >/app/disk-monitor.log
