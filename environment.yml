# micromamba create -y -f environment.yml && micromamba run -n quant-workbench workbench doctor
name: quant-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  # Without these two floors the solver prefers the newest Python and takes versions that are too old.
  - numba>=0.68
  - pytorch-cpu>=2.13
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.4
  - llvmlite>=0.50
  - markupsafe>=2
  - matplotlib-base>=3.11
  - numpy>=2.0
  - pandas>=2.2.2
  - pillow>=10
  - platformdirs>=4
  - pyarrow>=17
  - python-xxhash>=3.5
  - reportlab>=4.2
  - tqdm>=4.66
  - pip
  # The Hugging Face libraries come from pip, where their versions keep step with transformers.
  - pip:
      - -e .[dev]
variables:
  # numba would pick TBB here; sharing torch's OpenMP pool keeps the two from fighting over cores.
  NUMBA_THREADING_LAYER: omp
