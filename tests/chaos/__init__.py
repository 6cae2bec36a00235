"""The chaos run: sign-ins and tracker requests under random faults, followed by an audit of the results."""
