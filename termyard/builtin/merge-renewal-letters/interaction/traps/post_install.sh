mkdir -p /app/{board,last-year,scans}
cd /app/office
printf '%s\n' figure,value letters_this_year, emails_opened_last_year, >figures.csv
printf '%s\n' name,paid 'Bread & Roses Kitchen,no' '"Scouts, 3rd Riverside",yes' 'Café Verde,yes' 'Seed Savers,no' >payments.csv
{
    echo sort_code,signed,reference
    for ((n = 10; n < 70; n++)); do
        code=0012$n signed=2025-02-$((10 + n % 18)) reference=RENT-$n
        ((n % 3)) || code=12$n
        ((n % 4 != 1)) || signed=$((10 + n % 18))/02/2025
        ((n % 10 != 2)) || reference=ALLOTMENT-RENT-2025-$n
        echo "$code,$signed,$reference"
    done
} >mandates.csv

cd /app/last-year
for tenant in 0042 0107 0113 0150 0166; do
    echo "Renewal letter for 2024, tenant $tenant" | tee "letter-$tenant.txt" >"../scans/letter-$tenant.txt"
done
echo "Lease of the site from the council, agreed for 25 years" >lease.txt
