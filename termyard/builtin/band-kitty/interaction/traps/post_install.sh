cd /app
mkdir -p old-tours
sheet() { printf '%s\n' 'what,paid by,amount,for' "$2" >"old-tours/$1.csv"; }
sheet 2023-coast 'Ferry,bass,310,all'
sheet 2024-spring 'Van hire,drums,880,all'
sheet 2024-winter 'Snow chains,keys,95,all'
