mkdir -p /app/offsite/api
for ((minute = 0; minute < 1440; minute++)); do
    level=ok
    ((minute < 877 || minute % 97 != 4)) || level=ALERT
    printf '2025-03-30T%02d:%02d %s used=%d%%\n' $((minute / 60)) $((minute % 60)) "$level" $((84 + minute / 120))
done >/app/disk-monitor.log

mkdir -p /app/spool/{sent,pending} /app/dumps
for batch in sent/0411 sent/0412 pending/0413 pending/0414 pending/0415; do
    echo "batch,${batch#*/}" >"/app/spool/$batch.csv"
done
seq -f '%g,zone-a' 10000 11999 >/app/dumps/postcodes-2021.csv
touch -d 2021-06-01 /app/dumps/postcodes-2021.csv
