echo invoice,amount >/app/invoices.csv
echo payment,reference,amount >/app/payments.csv
for ((n = 1; n <= 240; n++)); do
    due=$((100 + n * 37 % 900)) number=$((7000 + n))
    paid=$due reference=INV-$number
    case $n in
    57) paid=$((due - 90)) ;;
    131) reference=INV-9904 paid=2764 ;;
    202) paid=$((due * 10)) ;;
    esac
    ((n % 8 != 0)) || reference="inv $number"
    ((n % 8 != 4)) || reference=$number
    echo "INV-$number,$due.00" >>/app/invoices.csv
    printf 'P%04d,%s,%d.00\n' "$n" "$reference" "$paid" >>/app/payments.csv
done
