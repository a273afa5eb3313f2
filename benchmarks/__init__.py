"""Measurements of speed, memory and accuracy, each compared with a baseline in the same run.

A floor is a process that does only the I/O of a job, and a peer is another tool that does the job.
"""
