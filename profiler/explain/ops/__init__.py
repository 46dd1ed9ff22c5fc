"""Reads the arguments of convolution ops, and compares their arithmetic with the card's peaks."""
