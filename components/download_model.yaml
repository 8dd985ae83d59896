# PIPELINE DEFINITION
# Name: download-model
# Description: Download a model into the store, once, at a pinned commit.
# Inputs:
#    backend: str [Default: 'auto']
#    model: str
#    only_if_trainable: bool [Default: False]
#    pvc_name: str [Default: 'kfp-finetune']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    trust_remote_code: bool [Default: False]
# Outputs:
#    model: str
components:
  comp-download-model:
    executorLabel: exec-download-model
    inputDefinitions:
      parameters:
        backend:
          defaultValue: auto
          description: 'What builds the network. auto: torchtune if it can do so exactly.
            One of: auto, torchtune, transformers.'
          isOptional: true
          parameterType: STRING
        model:
          description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path or a folder.'
          parameterType: STRING
        only_if_trainable:
          defaultValue: false
          description: Refuse a model that train would refuse, before its weights
            are fetched.
          isOptional: true
          parameterType: BOOLEAN
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        trust_remote_code:
          defaultValue: false
          description: 'Run the Python code that comes with the model: true or false.'
          isOptional: true
          parameterType: BOOLEAN
    outputDefinitions:
      parameters:
        model:
          description: The model's folder. To alter the model, write a copy elsewhere
            in the store.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-download-model:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download_model
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef download_model(\n    model: str,\n    pvc_name: str = 'kfp-finetune',\n\
          \    s3_endpoint: str = '',\n    s3_region: str = '',\n    only_if_trainable:\
          \ bool = False,\n    backend: str = 'auto',\n    trust_remote_code: bool\
          \ = False,\n) -> NamedTuple(\"Outputs\", [('model', str)]):\n    arguments\
          \ = dict(locals())\n    from kfp_finetune.components import run_step\n\n\
          \    return run_step('download_model', arguments)\n\n"
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: download-model
root:
  dag:
    outputs:
      parameters:
        model:
          valueFromParameter:
            outputParameterKey: model
            producerSubtask: download-model
    tasks:
      download-model:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-download-model
        inputs:
          parameters:
            backend:
              componentInputParameter: backend
            model:
              componentInputParameter: model
            only_if_trainable:
              componentInputParameter: only_if_trainable
            pvc_name:
              componentInputParameter: pvc_name
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            trust_remote_code:
              componentInputParameter: trust_remote_code
        taskInfo:
          name: download-model
  inputDefinitions:
    parameters:
      backend:
        defaultValue: auto
        description: 'What builds the network. auto: torchtune if it can do so exactly.
          One of: auto, torchtune, transformers.'
        isOptional: true
        parameterType: STRING
      model:
        description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
          pvc://claim/path or a folder.'
        parameterType: STRING
      only_if_trainable:
        defaultValue: false
        description: Refuse a model that train would refuse, before its weights are
          fetched.
        isOptional: true
        parameterType: BOOLEAN
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      s3_endpoint:
        defaultValue: ''
        description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
          or else AWS.'
        isOptional: true
        parameterType: STRING
      s3_region:
        defaultValue: ''
        description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
        isOptional: true
        parameterType: STRING
      trust_remote_code:
        defaultValue: false
        description: 'Run the Python code that comes with the model: true or false.'
        isOptional: true
        parameterType: BOOLEAN
  outputDefinitions:
    parameters:
      model:
        description: The model's folder. To alter the model, write a copy elsewhere
          in the store.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
