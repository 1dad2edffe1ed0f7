"""Who a caller is, which pages may call, and how much one user may ask for."""
