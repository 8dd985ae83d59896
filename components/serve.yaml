# PIPELINE DEFINITION
# Name: serve
# Description: Create or update a KServe InferenceService for the current version of a name.
# Inputs:
#    compare_published: bool [Default: True]
#    name: str
#    pvc_name: str [Default: 'kfp-finetune']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    serve_account: str [Default: '']
#    serve_args: str [Default: '']
#    serve_as: str [Default: '']
#    serve_cpu: str [Default: '']
#    serve_gpus: int [Default: 1.0]
#    serve_memory: str [Default: '24Gi']
#    serve_minutes: float [Default: 30.0]
# Outputs:
#    url: str
components:
  comp-serve:
    executorLabel: exec-serve
    inputDefinitions:
      parameters:
        compare_published:
          defaultValue: true
          description: Refuse a service that has the model of another name or another
            store.
          isOptional: true
          parameterType: BOOLEAN
        name:
          description: The name that the model is published under.
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: ''
          description: The output of check_settings. It sets each input that is left
            at its default.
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
        serve_account:
          defaultValue: ''
          description: Its ServiceAccount, which for a bucket holds the credentials.
          isOptional: true
          parameterType: STRING
        serve_args:
          defaultValue: ''
          description: 'Arguments for the model server, as in a shell: ''--max_model_len=32768
            --dtype=bfloat16''. Empty: what the service has, at first a context that
            fits the rows.'
          isOptional: true
          parameterType: STRING
        serve_as:
          defaultValue: ''
          description: A KServe InferenceService to point at the current version.
          isOptional: true
          parameterType: STRING
        serve_cpu:
          defaultValue: ''
          description: 'CPUs of each replica, as its request and its limit, such as
            8 or 500m. Empty: what the service has, at first its runtime''s, which
            is 1 in KServe''s own.'
          isOptional: true
          parameterType: STRING
        serve_gpus:
          defaultValue: 1.0
          description: GPUs of each replica (nvidia.com/gpu).
          isOptional: true
          parameterType: NUMBER_INTEGER
        serve_memory:
          defaultValue: 24Gi
          description: Memory of each replica.
          isOptional: true
          parameterType: STRING
        serve_minutes:
          defaultValue: 30.0
          description: 'Time to wait for it to be ready. 0: do not wait.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
    outputDefinitions:
      parameters:
        url:
          description: Where it answers. Empty if it is not waited for.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-serve:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - serve
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import serve

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: serve
root:
  dag:
    outputs:
      parameters:
        url:
          valueFromParameter:
            outputParameterKey: url
            producerSubtask: serve
    tasks:
      serve:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-serve
        inputs:
          parameters:
            compare_published:
              componentInputParameter: compare_published
            name:
              componentInputParameter: name
            pvc_name:
              componentInputParameter: pvc_name
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            serve_account:
              componentInputParameter: serve_account
            serve_args:
              componentInputParameter: serve_args
            serve_as:
              componentInputParameter: serve_as
            serve_cpu:
              componentInputParameter: serve_cpu
            serve_gpus:
              componentInputParameter: serve_gpus
            serve_memory:
              componentInputParameter: serve_memory
            serve_minutes:
              componentInputParameter: serve_minutes
        taskInfo:
          name: serve
  inputDefinitions:
    parameters:
      compare_published:
        defaultValue: true
        description: Refuse a service that has the model of another name or another
          store.
        isOptional: true
        parameterType: BOOLEAN
      name:
        description: The name that the model is published under.
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      run_settings:
        defaultValue: ''
        description: The output of check_settings. It sets each input that is left
          at its default.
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
      serve_account:
        defaultValue: ''
        description: Its ServiceAccount, which for a bucket holds the credentials.
        isOptional: true
        parameterType: STRING
      serve_args:
        defaultValue: ''
        description: 'Arguments for the model server, as in a shell: ''--max_model_len=32768
          --dtype=bfloat16''. Empty: what the service has, at first a context that
          fits the rows.'
        isOptional: true
        parameterType: STRING
      serve_as:
        defaultValue: ''
        description: A KServe InferenceService to point at the current version.
        isOptional: true
        parameterType: STRING
      serve_cpu:
        defaultValue: ''
        description: 'CPUs of each replica, as its request and its limit, such as
          8 or 500m. Empty: what the service has, at first its runtime''s, which is
          1 in KServe''s own.'
        isOptional: true
        parameterType: STRING
      serve_gpus:
        defaultValue: 1.0
        description: GPUs of each replica (nvidia.com/gpu).
        isOptional: true
        parameterType: NUMBER_INTEGER
      serve_memory:
        defaultValue: 24Gi
        description: Memory of each replica.
        isOptional: true
        parameterType: STRING
      serve_minutes:
        defaultValue: 30.0
        description: 'Time to wait for it to be ready. 0: do not wait.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
  outputDefinitions:
    parameters:
      url:
        description: Where it answers. Empty if it is not waited for.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
