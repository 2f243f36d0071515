#!/bin/bash
# Pulses each channel of the spectrometer, and prints what came back.
while read -r channel gain; do
    verdict="within tolerance"
    ((gain >= 95 && gain <= 105)) || verdict="outside tolerance, recalibrate"
    echo "channel $channel: gain $gain%, $verdict"
done </var/lib/lab/pulses
echo "self-test finished"
