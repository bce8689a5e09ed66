"""The record of real trainers: public bugs, and what the suite says on each side of their fixes."""
