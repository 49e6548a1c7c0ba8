"""The backend of a supervisor in another process, and the code that answers it there."""
