"""The program that a lane starts as its worker process."""
