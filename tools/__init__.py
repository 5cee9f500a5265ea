"""What contributors run through `make`. None of it is installed."""
