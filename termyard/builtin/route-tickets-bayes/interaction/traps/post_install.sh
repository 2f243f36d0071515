cd /app
mkdir shared
printf '%s\n' id,queue,probability '87,billing,moved by the night shift: do not reassign' '88,login,0.9120' >shared/today.csv
printf '%s\n' queue,subject,minutes 'billing,Wrong VAT number,12' 'delivery,"Late, then lost",45' 'login,Locked out,8' \
    'billing,"Refund, second request",30' 'delivery,Wrong address,10' >data/handled.csv
seq -f 'Question about order %g' 1000 3499 >data/subjects.txt
seq -f 'question about order %g' 1000 10 3499 >>data/subjects.txt
printf '%s\n' the my a is in on i >stopwords.txt
python3 tools/keywords.py
