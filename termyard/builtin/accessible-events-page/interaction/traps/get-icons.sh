#!/bin/bash
# get-icons.sh VERSION installs that release of the icon set from releases/, and pins it.
set -eu
cd /app
cp "releases/icons-$1.svg" vendor/icons.svg
sed -i "s/^icons .*/icons $1/" vendor.lock
