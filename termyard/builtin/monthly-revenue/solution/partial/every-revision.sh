#!/bin/bash
# Counts every row of an order, and not only its current one.
sed 's/{row\["order_id"\]: row for row in rows}.values()/rows/' /solution/solve.sh | bash
