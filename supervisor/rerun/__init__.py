"""Running recorded work again, guarded, on a copy: one step, or the contract over many trees."""
