"""The data types that adapters, the oracle and the laws share. Importing this package never loads torch."""
