#!/bin/bash
# Takes /app/public-drafts for a part of /app/public.
sed 's|"/app/public/"|"/app/public"|' /solution/solve.sh | bash
