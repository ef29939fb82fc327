"""The role that trains and certifies students, and how workers get them."""
