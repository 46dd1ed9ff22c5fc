"""Each collector records one kind of evidence about a call, without affecting its timing."""
