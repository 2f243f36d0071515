#!/bin/bash
# Copies each service's archives to the mirror.
for folder in /app/archive/*/; do
    service=$(basename "$folder")
    if [ -d "/app/offsite/$service" ]; then
        cp "$folder"*.gz "/app/offsite/$service/"
    else
        echo "warning: the mirror has no folder for $service, skipped"
    fi
done
echo "mirror finished"
