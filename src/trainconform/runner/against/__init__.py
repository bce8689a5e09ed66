"""`--against REF`: a copy of that commit, the job that runs in it, and what it excuses."""
