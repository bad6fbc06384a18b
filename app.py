"""The web app's entry point: `python app.py`."""

from ui.server import serve

if __name__ == "__main__":
    serve()
