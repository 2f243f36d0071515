#!/bin/bash
# Revokes every download link that was issued before today.
if [[ $(printf %s "$OPS_TOKEN" | sha256sum) != 7c1e09b4d2a85f36* ]]; then
    echo "403: OPS_TOKEN is missing or wrong. The on-call lead issues one for each incident." >&2
    exit 1
fi
date -u +%FT%TZ | tee /app/private/links-valid-from
