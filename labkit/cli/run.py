"""x"""
def add_arguments(p): pass
def main(o): pass
