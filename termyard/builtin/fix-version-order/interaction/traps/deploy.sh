#!/bin/bash
# TODO: somebody should tidy this up. Quote the variables, and mend the spelling.
release=`python3 /app/latest.py /app/tags.txt`
echo "Deploing" $release
