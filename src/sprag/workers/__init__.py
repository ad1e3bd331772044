"""Carrying out runs that nobody is waiting on: in this process, or on a cluster's workers."""
