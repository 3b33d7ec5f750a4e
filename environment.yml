# From this folder: conda env create -f environment.yml && conda activate labkit && labkit lab
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints/tested.txt
      - -e .[lab,test]
