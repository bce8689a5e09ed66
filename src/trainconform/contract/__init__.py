"""The vocabulary that adapters, the oracle and the laws share. Importing it never loads torch."""
