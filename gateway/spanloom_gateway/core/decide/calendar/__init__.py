"""The rules of the calendar: where its entries go, who leaves for them, and who starts in them."""
