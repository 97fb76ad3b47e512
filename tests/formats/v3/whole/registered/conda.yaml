channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=23.2.1
- pip:
  - mlflow==3.18.2
  - torch==2.14.1
  - numpy==2.4.6
  - pandas==3.1.2
  - pyarrow==26.0.1
  - scipy==1.17.1
  - pillow==13.0.0
  - pydantic==2.14.4
  - pyyaml==6.0.5
  - psutil==7.2.2
  - safetensors==0.8.0
  - webdataset==1.0.2
  - chardet==7.8.0
  - tenacity==9.2.1
name: mlflow-env
