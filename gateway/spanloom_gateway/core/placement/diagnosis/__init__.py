"""Explains a placement or a miss. `wording` writes the sentences, from facts that name no tenant or job."""
