"""`onchip label` and `onchip review`: what to ask a person, and the pages on which they answer."""
