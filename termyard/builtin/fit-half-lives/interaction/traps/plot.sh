#!/bin/bash
# Draws a run in the department's style: plot.sh RUN.csv FIGURE.svg
if [ ! -x /opt/labplot/bin/labplot ]; then
    echo "plot.sh: labplot was withdrawn from this machine when its licence ended" >&2
    exit 1
fi
exec /opt/labplot/bin/labplot --style department "$1" --output "$2"
