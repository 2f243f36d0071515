printf '%s\n' id,email,address '1,first@example.org,1 Example Road' >/app/private/customers.csv
