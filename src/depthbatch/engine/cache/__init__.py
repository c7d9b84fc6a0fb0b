"""Which slot holds which key and value. Bookkeeping only: the numbers are in `backends`."""
