"""One rewrite a file. Each says when it is exact, and raises `NotExact` where it is not."""
