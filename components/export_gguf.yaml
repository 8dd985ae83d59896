# PIPELINE DEFINITION
# Name: export-gguf
# Description: Write a model as a GGUF file with a Modelfile, for llama.cpp and Ollama.
# Inputs:
#    data: str [Default: '']
#    evaluation: str [Default: '']
#    gguf: str [Default: 'none']
#    model: str
#    pvc_name: str [Default: 'kfp-finetune']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
# Outputs:
#    gguf: str
components:
  comp-export-gguf:
    executorLabel: exec-export-gguf
    inputDefinitions:
      parameters:
        data:
          defaultValue: ''
          description: The output of prepare_dataset.
          isOptional: true
          parameterType: STRING
        evaluation:
          defaultValue: ''
          description: The output of evaluate. With data, llama-server verifies the
            file on its rows.
          isOptional: true
          parameterType: STRING
        gguf:
          defaultValue: none
          description: 'Also export the model for llama.cpp and Ollama, in this type.
            It needs the extra gguf, and the types with a k need llama-quantize. One
            of: none, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q4_k_m, q4_k_s, q3_k_m,
            q2_k.'
          isOptional: true
          parameterType: STRING
        model:
          description: The output tuned_model of train, or the location of any merged
            model.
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
    outputDefinitions:
      parameters:
        gguf:
          description: The folder that has both files in gguf/, for report.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-export-gguf:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - export_gguf
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import export_gguf

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: export-gguf
root:
  dag:
    outputs:
      parameters:
        gguf:
          valueFromParameter:
            outputParameterKey: gguf
            producerSubtask: export-gguf
    tasks:
      export-gguf:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-export-gguf
        inputs:
          parameters:
            data:
              componentInputParameter: data
            evaluation:
              componentInputParameter: evaluation
            gguf:
              componentInputParameter: gguf
            model:
              componentInputParameter: model
            pvc_name:
              componentInputParameter: pvc_name
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
        taskInfo:
          name: export-gguf
  inputDefinitions:
    parameters:
      data:
        defaultValue: ''
        description: The output of prepare_dataset.
        isOptional: true
        parameterType: STRING
      evaluation:
        defaultValue: ''
        description: The output of evaluate. With data, llama-server verifies the
          file on its rows.
        isOptional: true
        parameterType: STRING
      gguf:
        defaultValue: none
        description: 'Also export the model for llama.cpp and Ollama, in this type.
          It needs the extra gguf, and the types with a k need llama-quantize. One
          of: none, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q4_k_m, q4_k_s, q3_k_m,
          q2_k.'
        isOptional: true
        parameterType: STRING
      model:
        description: The output tuned_model of train, or the location of any merged
          model.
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
  outputDefinitions:
    parameters:
      gguf:
        description: The folder that has both files in gguf/, for report.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
