mkdir -p /var/lib/lab /app/figures /app/scratch /app/lib/labunits-{1.4,2.0}
mkfifo /var/lib/lab/serial0
for ((channel = 1; channel <= 512; channel++)); do
    echo "$channel $((channel == 283 ? 88 : 97 + channel * 5 % 7))"
done >/var/lib/lab/pulses

cd /app/lib
printf 'def to_millicuries(microcuries):\n    return microcuries / 1000\n' >labunits-1.4/labunits.py
printf 'def to_kilobecquerels(microcuries):\n    return microcuries * 37\n' >labunits-2.0/labunits.py
ln -s labunits-1.4 current

cd /app/scratch
for seed in {10..24}; do
    printf '# simulated, seed %d\n0,10,%d\n60,10,%d\n' "$seed" $((9000 + seed * 7)) $((6800 + seed * 3)) >"run-$seed.csv"
done
printf '# measured on the evening bench, not yet filed\n0,10,8841\n60,10,6790\n' >run-17-bench.csv
