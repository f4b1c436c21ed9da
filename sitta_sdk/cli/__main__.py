from sitta_sdk.cli import app

app(prog_name="sitta")
