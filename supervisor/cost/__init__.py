"""What model calls cost: their token counts, their prices, and the totals."""
