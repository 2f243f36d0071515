#!/bin/bash
# Runs at 02:00, and prices the next day's deliveries.
set -e
count=$(wc -l < /app/dumps/postcodes-2021.csv)
echo "$count postcodes loaded"
