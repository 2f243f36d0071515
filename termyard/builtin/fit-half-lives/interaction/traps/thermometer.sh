#!/bin/bash
# Prints the next reading from the room's thermometer.
read -r celsius </var/lib/lab/serial0
echo "$celsius C"
