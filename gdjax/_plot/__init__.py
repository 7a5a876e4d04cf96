"""The pictures behind `gdjax.plot`. Matplotlib is imported only when one is drawn."""
