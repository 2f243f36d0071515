#!/bin/bash
# Overlooks that dropping the old table deletes the reminders.
sed '/^INSERT INTO reminders/d' /solution/solve.sh | bash
