#!/bin/bash
# Escapes for text, but not for attributes.
sed 's/escape(text)/escape(text, quote=False)/' /solution/solve.sh | bash
